"""Reading each file once, into a summary that the rules compare and the cache keeps."""
