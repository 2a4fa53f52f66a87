"""Record linkage: from the rows of tables to text features, candidate pairs and links."""

from typing import TYPE_CHECKING

from fusedindex.lazy_exports import create_lazy_getter

if TYPE_CHECKING:
    from fusedindex.records.answer_files import (
        AnswerFiles,
        count_answers,
        is_answers_file,
        remove_last_answer,
    )
    from fusedindex.records.explanation_table import explain_stored_pair
    from fusedindex.records.prepared_tables import PreparedTables
else:
    __getattr__ = create_lazy_getter(
        __name__,
        {
            "answer_files": [
                "AnswerFiles",
                "count_answers",
                "is_answers_file",
                "remove_last_answer",
            ],
            "explanation_table": ["explain_stored_pair"],
            "prepared_tables": ["PreparedTables"],
        },
    )

__all__ = [
    "AnswerFiles",
    "PreparedTables",
    "count_answers",
    "explain_stored_pair",
    "is_answers_file",
    "remove_last_answer",
]
