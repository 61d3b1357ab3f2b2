"""The client process, which sends requests and times them. It imports no heavy library."""
