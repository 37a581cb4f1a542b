"""The fused output head: its logits exist one piece at a time."""
