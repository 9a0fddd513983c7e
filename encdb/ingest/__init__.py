"""From folders of photos to committed records."""

from encdb.extractors.walk import file_id
from encdb.ingest.adding import Damaged, Report, add

__all__ = ["Damaged", "Report", "add", "file_id"]
