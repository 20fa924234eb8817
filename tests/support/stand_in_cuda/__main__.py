import os
import sys

from tests.support.stand_in_cuda import environment

with_triton = sys.argv[1] == "--triton"
command = sys.argv[1 + with_triton :]
os.execvpe(command[0], command, os.environ | environment(with_triton))
