"""An RPC runtime with calls and futures alone, for the processes of one machine."""
