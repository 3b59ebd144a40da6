"""The conformance suite, which any backend must pass.

`rpcbackends conformance` runs it from any folder, and ignores that folder's pytest
settings.

**The JSON report** has `version` (1), `complete` (false if the run stopped early),
`chaos_seed`, `errors` (of the run itself) and `results`. Each result has `backend`,
`topic`, `case`, `mode` (`local`, `sync`, `async`, `remote` or null), `outcome`
(`passed`, `failed`, `known_failure` or `unsupported`), `seconds`, `reason` and
`detail`. The HTML report is one self-contained page, with each failure's detail.

**A file of known failures** is TOML, with an optional `version = 1` and one
`[[failure]]` table for each reason. A table has these keys:

- `cases` lists patterns of the form `topic/case`, in which `*` and `?` are wildcards.
- `reason` says why they fail.
- `backends` and `modes` are optional lists, which narrow the cases.
- `timeout` is optional: the seconds after which a case that hangs is cut short.

Listed cases still run. One that passes fails the run, and so does a pattern that
matches no case of the suite. A failure during setup is never excused.
"""

__all__: list[str] = []
