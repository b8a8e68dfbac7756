"""The formats of a job. Redis, a journal and a Batch each note the one that their work began in.

The fields are the same in both. But work that was stored in format 1 must end as it would have, so
for it these older rules still hold:

- A sampling field that is left out has its neutral value, whatever the model recommends. So a field
  with that value is not sent.
- A schema's objects are open unless it closes them, and their keys come in the schema's order.
- Thinking is part of the text, unless `reasoning` is set.
- The chat template gets the messages and tools as they were sent, and the tokenizer is not mended.
- A call's id depends on its arguments, and a prompt that is only tokenized must fit the context.
- A constrained completion in OpenAI's format has a default of 16 tokens.
"""

FIRST_FORMAT = 1
FORMAT = 2
