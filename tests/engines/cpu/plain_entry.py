"""Entry points by which vLLM's wheel for CUDA runs on a CPU, with none of its compiled kernels. For tests only."""


def platform():
    return "plain_platform.PlainPlatform"


def kernels():
    import plain_kernels

    plain_kernels.install()
