"""The images of rows: where they are found, and how they are kept.

In memory, an image is a part of its message: `{"type": "image", "image": SOURCE}`, with a path or a data URL.
"""

from workbench.data.images.files import embedded, thumbnail
from workbench.data.images.parts import sources, written
from workbench.data.records import data_url

__all__ = ["data_url", "embedded", "sources", "thumbnail", "written"]
