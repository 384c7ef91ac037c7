name: pre
