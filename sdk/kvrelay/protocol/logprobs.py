"""The values of `logprobs_mode`, which are vLLM's."""

RAW_LOGPROBS, PROCESSED_LOGPROBS = "raw_logprobs", "processed_logprobs"
# The processed logprob of a token that could not have been drawn. JSON has no -inf.
RULED_OUT = -9999.0
