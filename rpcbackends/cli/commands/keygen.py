"""Make a key file for the tensor service, and print its public key.

The file gets mode 0600, and an existing one is never overwritten.
"""

import argparse
import sys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        default="rpcbackends.key",
        help="the key file (default: %(default)s)",
    )
    parser.add_argument(
        "--show", action="store_true", help="print the public key of an existing file"
    )


def run(arguments: argparse.Namespace) -> int:
    from rpcbackends.service import Identity

    try:
        if arguments.show:
            identity = Identity.load(arguments.file)
        else:
            identity = Identity.generate()
            identity.save(arguments.file)
            print(f"Wrote {arguments.file}. Its public key is:", file=sys.stderr)
    except FileExistsError:
        reason = f"{arguments.file} exists, and is left as it is; --show prints its key"
    except (OSError, ValueError) as error:
        reason = str(error)
    else:
        print(identity.public_key)
        return 0
    print(f"rpcbackends keygen: {reason}", file=sys.stderr)
    return 1
