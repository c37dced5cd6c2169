"""Files to score or to index, read in the way that the model's own were."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import UserError, refuse
from .chats import ChatPairs, Chats, holds_chats
from .corpus import Files, Pairs, Text, Whole
from .finding import Location
from .reading import ReadOptions, Report


@dataclass(frozen=True)
class Opener:
    trained_with: ReadOptions = field(default_factory=ReadOptions)
    columns: tuple[str, str] | None = None  # those of the sources and targets, if they came from a table
    given: Mapping[str, Any] = field(default_factory=dict)  # on loading the model
    pairs_are_chats: bool = False

    def _ways(self, given: Mapping[str, Any]) -> Iterator[ReadOptions]:
        """What was given always holds. For the rest, a file may be like the run's own or be an ordinary one.

        UTF-8 comes first, because it would pass for many another encoding, and none of those passes for it.
        """
        trained, usual = self.trained_with, ReadOptions()
        ordinary = replace(trained, text_column=usual.text_column, file_format=usual.file_format)
        ways = (
            replace(way, encoding=encoding)
            for way in (trained, ordinary)
            for encoding in (usual.encoding, trained.encoding)
        )
        return iter(dict.fromkeys(replace(way, **{**self.given, **given}) for way in ways))

    def text(self, text: str, given: Mapping[str, Any]) -> Text:
        refuse(
            f"`{name}` goes with a file, not with a text."
            for name in given.keys() & {"encoding", "file_format", "text_column"}
        )
        return Text(text.replace("\r\n", "\n"), options=next(self._ways(given)))

    def files(
        self, file: Location | None, source: Any, target: Any, given: Mapping[str, Any], source_prefix: str
    ) -> Whole | None:
        if bool(source) != bool(target):
            raise UserError("Pairs need both a source and a target.")
        if file is None and not source:
            return None
        errors, sides = [], (source, target) if source else self.columns
        for options in self._ways(given):
            if file and not source and holds_chats(file, options):
                corpus: Files = Chats(file, options)
            elif sides:
                corpus = (ChatPairs if self.pairs_are_chats else Pairs)(
                    sides[0], sides[1], file, options, source_prefix
                )
            else:
                corpus = Files(file or "", options)
            try:
                corpus.spans()
                return corpus
            except UserError as error:
                errors.append(error)
        raise errors[0]


def refuse_unused(given: Mapping[str, Any], corpora: Mapping[str, Whole | None]) -> None:
    """Each option that was given must apply to one of the corpora."""
    read = {name: corpus for name, corpus in corpora.items() if corpus}
    if not read:
        refuse(
            f"`{name}` says how to read a file, and none is named. The run's own corpus is read as it was."
            for name in given
        )
    elif given:
        report = Report.of({name: corpus.report() for name, corpus in read.items()})
        refuse(problem for corpus in read.values() for problem in corpus.unused_keys(ReadOptions(**given), report))
