"""What vLLM adds to OpenAI's formats, translated to jobs and back. Nothing here does any I/O."""
