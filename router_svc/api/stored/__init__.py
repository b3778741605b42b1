"""The responses that `previous_response_id` goes on from, in a router's memory and in Redis."""
