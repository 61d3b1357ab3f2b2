"""Running a sweep from the notebook: the server checks, the client processes and the loads."""
