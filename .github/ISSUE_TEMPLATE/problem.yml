name: A wrong result, an error or a slow step
description: Tell us what happened, and on what machine.
body:
  - type: textarea
    id: what
    attributes:
      label: What happened?
      description: >-
        Say what you expected, and paste any error. A short program helps most. Name your trainer
        and its version, and how the model is sharded.
    validations:
      required: true
  - type: textarea
    id: check
    attributes:
      label: The output of check
      description: >-
        Run `python -m shardloss check`, or `torchrun --standalone --nproc-per-node N -m shardloss
        check` if you use several GPUs. It names your versions and your device.
      render: text
    validations:
      required: true
  - type: textarea
    id: bench
    attributes:
      label: The output of bench
      description: >-
        If it is about speed or memory, run `python -m shardloss bench --tokens T --vocab V
        --hidden H` in the same way, with your own sizes.
      render: text
