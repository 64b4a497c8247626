"""`python -m monai_ddp_ext` is the `monai-ddp` command."""

from monai_ddp_ext.cli import main

if __name__ == "__main__":
    main(prog_name="monai-ddp")
