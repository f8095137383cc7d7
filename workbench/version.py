VERSION = "0.1.0"
# In the first bytes of every model file that Workbench writes, where readers ignore it.
WRITER_NAME = b"edge-workbench"
