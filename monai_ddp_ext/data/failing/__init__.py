"""In a worker: finding the case on which a training failed, and what is wrong with it.

While all goes well, `batches` only notes which indices each batch was drawn from. All else happens after an error,
from its traceback's frames. What is found goes to the supervisor as notices.
"""
