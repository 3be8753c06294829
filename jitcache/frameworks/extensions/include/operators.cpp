/* What an extension on the quick path is linked with if it has TORCH_LIBRARY. It uses torch's stable C interface. */
#line 3 "operators.cpp" /* With its path in `__FILE__`, a hit would depend on the working directory. */
#include <torch/extension.h>

#include <exception>
#include <string>
#include <vector>

extern "C" {
/* These two are in calls.cpp and in quick.cpp. */
const char* jitcache_call(void (*body)(void*), void* data);
extern const char* jitcache_unsupported;

typedef void Boxed(uint64_t* stack, uint64_t arguments, uint64_t results);
int32_t aoti_torch_library_init_def(const char* scope, const char* file, uint32_t line, void** library);
int32_t aoti_torch_library_init_fragment(const char* scope, const char* file, uint32_t line, void** library);
int32_t aoti_torch_library_init_impl(const char* scope, const char* key, const char* file, uint32_t line, void** library);
int32_t aoti_torch_library_def(void* library, const char* schema);
int32_t torch_library_impl(void* library, const char* name, Boxed*, uint64_t version);
int32_t aoti_torch_delete_library_object(void* library);
int32_t aoti_torch_new_tensor_handle(const at::Tensor*, uint64_t* box);
int32_t aoti_torch_delete_tensor_object(uint64_t box);
int32_t torch_new_list_reserve_size(size_t, uint64_t* list);
int32_t torch_list_size(uint64_t list, size_t*);
int32_t torch_list_get_item(uint64_t list, size_t, uint64_t* item);
int32_t torch_list_push_back(uint64_t list, uint64_t item);
int32_t torch_delete_list(uint64_t list);
int32_t torch_new_string_handle(const char*, size_t, uint64_t* box);
int32_t torch_string_length(uint64_t box, size_t*);
int32_t torch_string_c_str(uint64_t box, const char**);
int32_t torch_delete_string(uint64_t box);
}

namespace jitcache_torch {

std::vector<std::string> types_of(void (*spell)(Speller));

/* The version of the interface, which is that of torch 2.10. */
constexpr uint64_t VERSION = uint64_t(2) << 56 | uint64_t(10) << 48;
constexpr int MAX_KERNELS = 256;
typedef std::vector<std::vector<int64_t>> Lists;

#define RESULT_OF(T, function, ...) [&] { T made{}; TORCH_CHECK(!function(__VA_ARGS__, &made)); return made; }()
size_t Stack::size_of(uint64_t list) { return RESULT_OF(size_t, torch_list_size, list); }
uint64_t Stack::item_of(uint64_t list, size_t position) { return RESULT_OF(uint64_t, torch_list_get_item, list, position); }
uint64_t Stack::new_list(size_t count) { return RESULT_OF(uint64_t, torch_new_list_reserve_size, count); }
void Stack::delete_list(uint64_t list) { torch_delete_list(list); }
void Stack::append(uint64_t list, uint64_t item) { TORCH_CHECK(!torch_list_push_back(list, item)); }

#define BOX(T)                                                                                   \
    void Stack::take(uint64_t box, T& value) { memcpy(&value, &box, sizeof value); }             \
    uint64_t Stack::give(T const& value) { uint64_t box = 0; memcpy(&box, &value, sizeof value); return box; }
BOX(int64_t) BOX(double) BOX(bool)

uint64_t Stack::give(const at::Tensor& value) { return RESULT_OF(uint64_t, aoti_torch_new_tensor_handle, &value); }
void Stack::take(uint64_t box, at::Tensor& value)
{
    value = std::move(*reinterpret_cast<at::Tensor*>(box));
    aoti_torch_delete_tensor_object(box);
}

uint64_t Stack::give(const std::string& value) { return RESULT_OF(uint64_t, torch_new_string_handle, value.data(), value.size()); }
void Stack::take(uint64_t box, std::string& value)
{
    value.assign(RESULT_OF(const char*, torch_string_c_str, box), RESULT_OF(size_t, torch_string_length, box));
    torch_delete_string(box);
}

void Stack::take(uint64_t box, at::IntArrayRef& value)
{
    std::vector<int64_t>& list = static_cast<Lists*>(kept)->emplace_back();
    take(box, list);
    value = list;
}

/* These need no constructor, since the user's blocks may run before this file's would. */
static Bound<Stack> kernels[MAX_KERNELS];
static int kernel_count;
static torch::Library *first_block, **next_block = &first_block;
static struct Registered {
    std::vector<void*> libraries;
    /* A line for each registration: its namespace, its operator, and the schema of its C++ function if it has one. */
    std::string lines;
}* registered;
extern "C" { __attribute__((visibility("default"))) bool jitcache_registration_failed; }

__attribute__((noinline)) static void run_kernel(int number, uint64_t* values)
{
    struct Run {
        const Bound<Stack>& kernel;
        Stack stack;
        std::exception_ptr error;
    };
    Lists lists;
    Run run{kernels[number], {values, &lists}};
    const char* problem = jitcache_call([](void* data) {
        Run& run = *static_cast<Run*>(data);
        try {
            run.kernel.call(run.stack, run.kernel.function);
        } catch (...) {
            run.error = std::current_exception();
        }
    }, &run);
    if (run.error)
        std::rethrow_exception(run.error);
    TORCH_CHECK(!problem, problem);
}

/* A boxed kernel gets no data of its own, so each needs a function. */
template <int... I> Boxed* boxed(int number, std::integer_sequence<int, I...>)
{
    static Boxed* const all[] = {[](uint64_t* values, uint64_t, uint64_t) { run_kernel(I, values); }...};
    return all[number];
}

static std::string schema_of(const Bound<Stack>& bound)
{
    std::vector<std::string> types = types_of(bound.spell);
    std::string schema = "(";
    for (size_t at = 0; at + 1 < types.size(); ++at)
        schema.append(at ? ", " : "").append(types[at]).append(" _").append(std::to_string(at));
    std::string result = types.back()[0] == '(' ? types.back() : "(" + types.back() + ")";
    for (size_t at = 1, number = 0; result != "()" && (at = result.find_first_of(",)", at)) != result.npos; at += 5)
        result.insert(at, " _" + std::to_string(number++));
    return schema + ") -> " + result;
}

static bool succeeded(int32_t status)
{
    jitcache_registration_failed |= status != 0;
    return !status;
}

extern "C" __attribute__((visibility("default"))) const char* jitcache_registrations()
{
    return registered ? registered->lines.c_str() : "";
}

/* Removes all of the library's registrations, and makes them again if they are `wanted`. */
extern "C" __attribute__((visibility("default"))) void jitcache_register(bool wanted)
{
    for (; registered && !registered->libraries.empty(); registered->libraries.pop_back())
        aoti_torch_delete_library_object(registered->libraries.back());
    delete std::exchange(registered, nullptr);
    kernel_count = jitcache_registration_failed = false;
    for (torch::Library* block = wanted ? first_block : nullptr; block; block = block->next_)
        block->run();
}

}

namespace torch {

using namespace jitcache_torch;

Library::Library(const char* scope, const char* key, bool is_fragment, void (*block)(Library&))
    : scope_(scope), key_(key), is_fragment_(is_fragment), block_(block)
{
    *std::exchange(next_block, &next_) = this;
    run();
}

void Library::run()
{
    registered = registered ? registered : new Registered;
    auto* open = is_fragment_ ? aoti_torch_library_init_fragment : aoti_torch_library_init_def;
    if (!key_ && !succeeded(open(scope_, "an extension", 0, &handle_)))
        return;
    if (!key_)
        registered->libraries.push_back(handle_);
    registered->lines.append(scope_).append("\t\t\n");
    block_(*this);
}

const char* Library::key_of(at::DeviceType device)
{
    if (device != kCPU && device != kCUDA && device != kMeta)
        jitcache_unsupported = "an operator has a kernel for another device";
    return device == kCPU ? "CPU" : device == kCUDA ? "CUDA" : "Meta";
}

Library& Library::def(const char* schema)
{
    if (succeeded(key_ ? 1 : aoti_torch_library_def(handle_, schema)))
        registered->lines.append(scope_).append("\t").append(schema, strcspn(schema, "( \n")).append("\t\n");
    return *this;
}

Library& Library::define(const char* name_or_schema, Bound<Stack> bound)
{
    std::string name(name_or_schema, strcspn(name_or_schema, "( \n"));
    def(strchr(name_or_schema, '(') ? name_or_schema : (name + schema_of(bound)).c_str());
    return implement(name.c_str(), nullptr, bound);
}

Library& Library::implement(const char* name, const char* key, Bound<Stack> bound)
{
    void* library;
    if (kernel_count == MAX_KERNELS || !strcmp(scope_, "_"))
        jitcache_unsupported = "it has a great many operators, or a fallback";
    else if (succeeded(aoti_torch_library_init_impl(scope_, key ? key : "CompositeImplicitAutograd", "an extension", 0, &library))) {
        registered->libraries.push_back(library);
        registered->lines.append(scope_).append("\t").append(name).append("\t").append(schema_of(bound)).append("\n");
        kernels[kernel_count] = bound;
        succeeded(torch_library_impl(library, name, boxed(kernel_count++, std::make_integer_sequence<int, MAX_KERNELS>()), VERSION));
    }
    return *this;
}

}
