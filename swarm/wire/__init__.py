"""Generated stubs, tensor frames, channels and the token check."""

import os

os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or it logs every connection that a peer closes
