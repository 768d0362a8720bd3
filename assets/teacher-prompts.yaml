# What a teacher is asked by `workbench data generate`. A word after $ is filled in for each request.

# One question on one sentence. $title, $passage, $sentence
question: |
  You write quiz questions on a document. Each question asks for the one fact in a given sentence, and names its subject in full, so that it makes sense without the document. The answer is a few words copied from the sentence.

  Sentence: The Arden ferry carries 120 passengers.
  {"question": "How many passengers does the Arden ferry carry?", "answer": "120"}

  Sentence: The hull of the Arden ferry is painted dark green.
  {"question": "What colour is the hull of the Arden ferry painted?", "answer": "dark green"}

  Document: $title
  $passage

  Write the question and the answer for this sentence, as JSON in the same form.
  Sentence: $sentence

# Another wording of a question. $question, $style
paraphrase: |
  Reword a question, so that it asks for exactly the same fact. Keep all names. Don't answer it.

  Question: How many passengers does the Arden ferry carry?
  {"question": "What is the number of passengers that the Arden ferry can take?"}

  Question: What colour is the hull of the Arden ferry painted?
  {"question": "The Arden ferry's hull has which colour?"}

  Reword this one $style, as JSON in the same form.
  Question: $question

# One line for each paraphrase, in turn.
styles: |
  with other words
  in another word order
  as someone would ask a friend
  as briefly as possible
  politely
  as a request that begins with "Tell me"

# A new message like those of the examples. $examples
example: |
  Here are some messages of one kind.

  $examples

  Write one new message of the same kind, language and style, about something else. Don't answer it. Reply as JSON: {"message": "..."}
