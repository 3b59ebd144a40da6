"""Makes torch's RPC names resolve to this runtime. See docs/migrating.md."""

__all__ = ["install"]


def install(backend: str | None = None) -> None:
    """Run `torch.distributed.rpc`, and what is built on it, on `backend`.

    Call it before `init_rpc`, in every process. Names that were already imported from
    torch are rebound. It starts no thread and opens no socket, so a process may fork
    afterwards. Calling it again only changes the backend, if one is given.
    """
    # Here, so that the launcher can import this package without loading torch.
    from rpcbackends.compat import lifecycle, names

    lifecycle.prepare(backend)
    names.replace_torch_names()
