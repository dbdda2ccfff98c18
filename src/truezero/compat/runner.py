"""`deepspeed.launcher.runner`: what the `deepspeed` command and `accelerate launch` import."""

import os
import sys

__all__ = ["DEEPSPEED_ENVIRONMENT_NAME", "main"]

DEEPSPEED_ENVIRONMENT_NAME = os.environ.get("DS_ENV_FILE", ".deepspeed_env")


def main(args: list[str] | None = None) -> None:
    """Become `truezero run`, which passes `--local_rank` as the `deepspeed` command does."""
    arguments = sys.argv[1:] if args is None else args
    os.execv(sys.executable, [sys.executable, "-m", "truezero", "run", "--local_rank", *arguments])


if __name__ == "__main__":
    main()
