"""Adapters for trainers. Each imports its trainer only when it is used."""

from shardloss.integrations import _stored  # noqa: F401
