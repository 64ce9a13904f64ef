"""Functions that raise when called, but must be found for cuda.core to start."""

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
