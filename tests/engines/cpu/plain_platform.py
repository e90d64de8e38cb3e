"""vLLM's CPU platform, for a processor that it has no kernels for."""

import os

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class PlainPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        """This one gets the model runner that needs no Triton."""
        return CpuArchEnum.OTHER

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """Workers that are forked need not import vLLM again."""
        super().check_and_update_config(vllm_config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    @classmethod
    def import_kernels(cls):
        pass
