"""Letting the links of an index work inside JupyterLab's HTML viewer."""

from jupyter_server.base.handlers import AuthenticatedFileHandler


class FileHandler(AuthenticatedFileHandler):
    """Serves `/files/`. A request must still be logged in.

    Jupyter accepts a GET request whose Referer header shows that it came from Jupyter's own origin.
    The viewer sends no Referer, so also accept the header in which the browser states that origin.
    """

    def check_referer(self) -> bool:
        is_same_origin = self.request.headers.get("Sec-Fetch-Site") == "same-origin"
        return is_same_origin or super().check_referer()
