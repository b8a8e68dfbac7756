"""An engine whose tokens are computed by a vLLM or a llama.cpp server, over HTTP.

`engine.py` decides which requests are on the server. `sequence.py` turns each into as many
completions as it takes. `vllm.py` and `llama_cpp.py` say how one completion is spelled.
"""
