// PyTorch chooses the compiler by a file's ending.
#include "operator.cu"
