"""Source → passages, for a teacher to ask about."""

from collections.abc import Iterator

from workbench.config.source import SourceConfig
from workbench.data import documents, readers, sources
from workbench.data.documents import Passage
from workbench.data.readers.files import DataFile
from workbench.data.records import notice
from workbench.data.rows import Problem


def document_files(source: str, options: SourceConfig) -> list[DataFile]:
    """The source's documents and text files, also those that lie beside data files."""
    suffixes = (*documents.SUFFIXES, *readers.TEXT_SUFFIXES)
    return [file for file in sources.training_files(source, options, with_documents=True) if file.suffix in suffixes]


def read_passages(source: str, options: SourceConfig) -> Iterator[Passage | Problem]:
    """Those of its documents, and of any rows of plain text."""
    options = options.for_source(source)
    for file in sources.training_files(source, options, with_documents=True):
        passed_over = 0
        for record in sources.read_records(file, options):
            if isinstance(record, Problem):
                yield record
            elif not isinstance(record.value, dict) or not isinstance(text := record.value.get("text"), str):
                passed_over += 1
            else:
                about = record.value.get("metadata")
                yield from documents.cut_markdown(
                    text, file.name, about.get("page") if isinstance(about, dict) else None
                )
        if passed_over:
            yield notice("no text", file.name, f"{passed_over} rows have no text column", "They are not asked about.")
