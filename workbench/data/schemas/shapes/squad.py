"""SQuAD: answers as spans of a context, and in its own files, questions nested in paragraphs."""

from workbench.data.records import Notes
from workbench.data.schemas.cells import decoded
from workbench.data.schemas.registry import Object, rewrites, without


@rewrites("record", "paragraphs", "qas")
def squad_article(record: Object, notes: Notes) -> list[Object] | None:
    paragraphs = record.get("paragraphs", [record])
    if not isinstance(paragraphs, list) or not all(isinstance(item, dict) and "qas" in item for item in paragraphs):
        return None
    article = without(record, "paragraphs", "qas")
    questions = [article | without(item, "qas") | question for item in paragraphs for question in item["qas"]]
    return [(squad_question(question, notes) or [question])[0] for question in questions]


@rewrites("record", "answers")
def squad_question(record: Object, notes: Notes) -> list[Object] | None:
    """The first annotator's span is the reply. A question without an answer has an empty one."""
    answers = decoded(record.get("answers"))
    if isinstance(answers, dict) and isinstance(answers.get("text"), list):
        texts = answers["text"]
    elif isinstance(answers, list) and all(isinstance(span, dict) and "text" in span for span in answers):
        texts = [span["text"] for span in answers]
    else:
        return None
    if "context" not in record:
        return None
    return [without(record, "is_impossible", "plausible_answers") | {"answers": texts[0] if texts else ""}]
