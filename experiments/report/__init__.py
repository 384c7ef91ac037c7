"""The sentences, the figures and the page of a report."""
