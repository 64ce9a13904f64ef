"""Functions that cuda-bindings finds, though they only refuse. cuda.core does not start without."""

_NAMES = """
    cuArray3DCreate cuArrayDestroy cuMipmappedArrayCreate cuMipmappedArrayDestroy
    cuMipmappedArrayGetLevel cuSurfObjectCreate cuSurfObjectDestroy cuTexObjectCreate
    cuTexObjectDestroy cuGraphicsUnmapResources cuGraphicsUnregisterResource
    cuCtxFromGreenCtx cuDevResourceGenerateDesc cuGreenCtxCreate cuGreenCtxDestroy
    cuGreenCtxStreamCreate
    cuGraphExecUpdate cuGraphNodeFindInClone cuGraphNodeSetParams
    cuLibraryGetKernel cuLibraryLoadData cuLibraryLoadFromFile cuLibraryUnload cuLinkDestroy
    cuDeviceGetMemPool cuMemAllocAsync cuMemAllocFromPoolAsync cuMemFreeAsync cuMemPoolCreate
    cuMemPoolDestroy cuMemPoolSetAccess
    cuIpcOpenEventHandle cuMemPoolImportFromShareableHandle
    cuMemPoolImportPointer cuMemAllocHost
"""

REFUSING = frozenset(_NAMES.split())
