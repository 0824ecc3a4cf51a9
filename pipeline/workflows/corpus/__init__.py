"""`reach pairs`: draws states from a corpus, and gives each its targets."""
