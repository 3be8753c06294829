/* Wrappers for the functions of cuBLAS that a library uses. They move a handle's work from the default stream.
 *
 * JITCACHE_FUNCTIONS has `WRAP(name)` for each. All take a handle first, and then only integers and pointers, so one list
 * of words can pass on the arguments of any of them, with no header.
 */
#include <pthread.h>

extern "C" {
void* jitcache_stream_for(void* stream);
int cublasGetStream_v2(void* handle, void** stream);
int cublasSetStream_v2(void* handle, void* stream);
}

#define SIX(each, row) each(row##0), each(row##1), each(row##2), each(row##3), each(row##4), each(row##5)
#define WORDS(each) SIX(each, a), SIX(each, b), SIX(each, c), SIX(each, d), SIX(each, e)
#define PARAMETER(name) long name
#define ARGUMENT(name) name

typedef int Function(void* handle, WORDS(PARAMETER));

/* Held while a handle has another stream than its own, since threads may share the handle. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int call(Function* function, void* handle, WORDS(PARAMETER))
{
    void* own = nullptr;
    pthread_mutex_lock(&lock);
    void* wanted = cublasGetStream_v2(handle, &own) ? own : jitcache_stream_for(own);
    bool is_default = reinterpret_cast<unsigned long>(own) <= 1;
    if (!is_default)
        pthread_mutex_unlock(&lock);
    if (wanted != own)
        cublasSetStream_v2(handle, wanted);
    int status = function(handle, WORDS(ARGUMENT));
    if (wanted != own)
        cublasSetStream_v2(handle, own);
    if (is_default)
        pthread_mutex_unlock(&lock);
    return status;
}

#define WRAP(name)                                                                                             \
    extern "C" Function __real_##name;                                                                         \
    extern "C" int __wrap_##name(void* handle, WORDS(PARAMETER)) { return call(__real_##name, handle, WORDS(ARGUMENT)); }
JITCACHE_FUNCTIONS
