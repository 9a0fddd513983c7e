"""From folders of photos to committed records."""

from encdb.ingest.adding import Damaged, Report, add
from encdb.ingest.walk import file_id

__all__ = ["Damaged", "Report", "add", "file_id"]
