/* Lets XLA's CPU backend call jitcache's handler, by giving it the stream and the context that a GPU backend would.
 * It is compiled against jaxlib's own header, so it also holds the handler's copy of those structs to the real ones. */
#include "xla/ffi/api/c_api.h"

int cuCtxSetCurrent(void *context);

XLA_FFI_Handler *handler;
void *context;
unsigned traits;

static XLA_FFI_Error *get_stream(XLA_FFI_Stream_Get_Args *args)
{
    args->stream = NULL;
    cuCtxSetCurrent(context);
    return NULL;
}

XLA_FFI_Error *with_stream(XLA_FFI_CallFrame *frame)
{
    if (frame->extension_start) {
        XLA_FFI_Error *error = handler(frame);
        traits = ((XLA_FFI_Metadata_Extension *)frame->extension_start)->metadata->traits;
        return error;
    }
    XLA_FFI_Api api = *frame->api;
    XLA_FFI_CallFrame copy = *frame;
    api.XLA_FFI_Stream_Get = get_stream;
    copy.api = &api;
    return handler(&copy);
}
