"""`python -m fusedindex_cli`, for when the `fusedindex` script is not on `PATH`."""

from fusedindex_cli import main

if __name__ == "__main__":
    raise SystemExit(main())
