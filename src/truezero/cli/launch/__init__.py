"""`truezero run`: starts a script on every rank, with `import deepspeed` giving truezero."""

import sys

from truezero.cli.launch import hosts, node, options, ssh

__all__ = ["run"]


def run(arguments: list[str]) -> int:
    """Run the job to its end, and return the exit status."""
    args = options.parse(arguments)
    cluster = hosts.choose(args)
    if cluster is None:
        failure = node.launch(args, hosts.local_devices(args))
    elif args.no_ssh or (len(cluster) == 1 and not args.force_multi):
        failure = node.launch(*hosts.place_by_hand(args, cluster))
    else:
        failure = ssh.launch(args, cluster)
    if failure is None:
        return 0
    print(failure, file=sys.stderr)
    return failure.status
