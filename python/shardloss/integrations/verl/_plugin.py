"""verl imports this module in every process, through the entry point `verl.plugins`."""

import os

if os.environ.get("SHARDLOSS_VERL", "0") not in ("", "0"):
    try:
        from shardloss.integrations.verl import use_fused_loss

        use_fused_loss()
    except Exception as error:  # verl would swallow it, and train without us
        raise SystemExit(f"SHARDLOSS_VERL is set, but shardloss failed: {error!r}") from error
