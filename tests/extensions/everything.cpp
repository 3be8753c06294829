// What the stand-in headers cover. test_meaning.py builds it with them and with torch's own function.
#include <ATen/AccumulateType.h>
#include <ATen/OpMathType.h>
#include <torch/extension.h>

using torch::Tensor;
using namespace torch::indexing;

template <class T> T same(T value) { return value; }
template <class... A> std::string text(const A&... parts) { std::ostringstream out; ((out << parts << ' '), ...); return out.str(); }

std::string facts(const Tensor& x) {
    return text(x.dim(), x.numel(), x.sizes(), x.strides(), x.storage_offset(), x.element_size(), x.nbytes(), x.scalar_type(),
                x.dtype(), x.device(), int(x.get_device()), x.is_cuda(), x.is_cpu(), x.is_contiguous(), x.is_floating_point(),
                x.requires_grad(), x.defined(), x.is_sparse(), x.type().is_cuda(), x.type().scalarType(), x.toString(),
                x.dtype() == torch::kFloat32, x.options().dtype() != at::kHalf, x.device() == torch::kCPU,
                x.sizes() == std::vector<int64_t>{2, 3}, x.sizes() != x.strides(), x.device().type(), abs(-1.5f), std::max(1, 2));
}
int64_t size_of(Tensor x, int dim) { return x.size(dim) * 100 + x.stride(dim); }
float first(Tensor x) { return *x.data_ptr<float>() + *x.const_data_ptr<float>() + *static_cast<float*>(x.data_ptr()); }
bool has_data(Tensor x) { return x.data_ptr(); }
double item(Tensor x) { return x.item<double>() + x.item().toFloat(); }
std::string scalar(at::Scalar s) { return text(s, s.toDouble(), s.toBool(), -s, s.toLong(), s.to<int>()); }
std::string undefined() { Tensor x; return text(x.defined(), x.is_cuda(), x.is_cpu()); }

std::vector<Tensor> made(Tensor x) {
    int n = 2;
    return {torch::zeros({n, 3}), torch::ones(4, x.options()), torch::full({1}, 2.5, torch::dtype(torch::kFloat64)),
            torch::zeros_like(x), torch::ones_like(x, torch::kInt32), at::zeros(x.sizes(), x.options().dtype(at::kLong)),
            torch::zeros({2}, torch::TensorOptions().dtype(torch::kF16).device("cpu").requires_grad(true)),
            torch::zeros({}, torch::device(x.device())), torch::arange(5), torch::arange(1.0, 3, 0.5), torch::eye(2),
            torch::zeros({1, 2, 3, 4}, x.options().dtype(x.dtype())).contiguous(at::MemoryFormat::ChannelsLast),
            torch::full_like(x, true), x.new_zeros({2}), torch::empty({0, 3}, torch::kCPU), torch::empty_like(x).zero_(),
            torch::randn({3}).mul(0).abs(), torch::linspace(0, 1, 3), torch::zeros(x.sizes().vec()), torch::zeros(x.sizes().slice(1))};
}
std::vector<Tensor> operators(Tensor x, Tensor y) {
    auto [values, places] = torch::max(x, 1);
    return {x + y, x - 1, 1 - x, 2 / y, x * 2.5, 3 * x, -x, x / y, x > 1, 1 >= x, x == y, 2 != x, (x > 0) & ~(y > 2), x[1], x[-1][0],
            x.sum(), x.sum(0), x.sum({-2, -1}, true), x.to(torch::kDouble).mean(1, true), x.to(torch::kDouble).var(0),
            x.toType(torch::kFloat).std(1), x.t().contiguous(), x.view({-1}), x.reshape({3, 2}), x.slice(1, 1), x.slice(1, 0, -1, 2),
            x.unsqueeze(0).squeeze(), x.permute({1, 0}), x.transpose(0, 1), x.expand({2, 2, 3}), x.flatten(), x.clone(), x.cpu(),
            x.to(y.dtype()), x.to(y.options()), x.to(y.device(), torch::kInt), torch::matmul(x, x.t()), torch::cat({x, x}, 1),
            torch::stack(std::vector<Tensor>{x, x}), torch::clamp(x, 1, 3), torch::clamp(x, c10::nullopt, 2.5), at::exp(x), relu(x),
            torch::where(x > 1, x, y), torch::cumsum(x, 1), values, places, x.argmax(), x.pow(2), x.split(1)[1], x.flip({0}),
            torch::div(x, 2, "floor"), torch::einsum("ij->ji", {x}), x.detach(), x.index({Slice(), Slice(1, None, 2)}),
            x.index({"...", -1, None}), x.index({x > 2}), x.index({true, Ellipsis}),
            torch::conv1d(x.unsqueeze(0), x.unsqueeze(0), {}, 1, 1), torch::max_pool1d(x.unsqueeze(0).to(at::kFloat), 2)};
}
Tensor written(Tensor x, Tensor y) {
    Tensor other = x;
    other = y;
    x[0] = y[1];
    x[1][0] = 7;
    x += 1;
    x *= y;
    x.add_(y, 2).clamp_(0, 60).index_put_({0, Slice(1)}, -1);
    torch::mul_out(other, x, x);
    return x;
}
Tensor without_grad(Tensor x) { torch::NoGradGuard guard; return x * 2; }
Tensor dispatched(Tensor x) {
    Tensor out = torch::empty_like(x);
    AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::ScalarType::BFloat16, x.scalar_type(), "dispatched", [&] {
        auto in = x.accessor<scalar_t, 2>();
        auto to = out.packed_accessor32<scalar_t, 2>();
        for (const auto i : c10::irange(x.size(0)))
            for (int j = 0; j < in.size(1); ++j)
                to[i][j] = float(in[i][j] * scalar_t(1.1)) + sizeof(at::acc_type<scalar_t, false>) + 2 * sizeof(at::acc_type<scalar_t, true>)
                           + 4 * sizeof(at::opmath_type<scalar_t>);
    });
    return out;
}
void throws(int kind, Tensor x) {
    TORCH_CHECK(kind != 0, "the sizes are ", x.sizes(), ", ", 1.5, ' ', x.scalar_type(), std::string(" and"), true);
    TORCH_CHECK_VALUE(kind != 1, "value") TORCH_CHECK_INDEX(kind != 2, "index") TORCH_CHECK_TYPE(kind != 3, "type")
    if (kind == 4) AT_ERROR("error ", kind);
    if (kind == 5) throw std::invalid_argument("argument");
    if (kind == 6) throw std::out_of_range("range");
    if (kind == 7) throw std::runtime_error("run");
    if (kind == 8) throw std::bad_alloc();
    if (kind == 9) x.view({5});
    if (kind == 10) x.select(0, 9);
    if (kind == 11) at::zeros({1}, torch::requires_grad());
    if (kind == 12) x.sizes().at(5);
    if (kind == 13) throw 1;
    if (kind == 14) x.index({Slice(0, 1, 0)});
    AT_ASSERTM(kind != 15, "assert");
    TORCH_CHECK(kind != 16);
    if (kind == 17) torch::zeros({2}, torch::dtype(torch::kInt).requires_grad(true));
    try { py::none().cast<int>(); } catch (const std::runtime_error&) { }
    try { x.view({7}); } catch (const std::exception&) { }
}
void warns(Tensor x) { Tensor out = torch::zeros({1}); torch::add_out(out, x, x); }
Tensor with_object(py::object holder, py::object bias) {
    Tensor x = holder.attr("real").cast<Tensor>();
    return bias.is_none() ? x : x + bias.cast<int>();
}

Tensor scaled(const Tensor& x, double by, int64_t plus, bool flips, const std::optional<Tensor>& bias) {
    TORCH_CHECK_VALUE(by >= 0, "negative");
    return (flips ? -x : x) * by + plus + bias.value_or(torch::zeros_like(x));
}
std::tuple<Tensor, int64_t> joined(std::vector<Tensor> parts, at::IntArrayRef shape, std::string word) {
    return {torch::cat(parts).view(shape), word.size()};
}
void fill(Tensor& x, std::optional<double> value) { x.fill_(value.value_or(-1)); }

TORCH_LIBRARY(SCOPE, m) {
    m.def("scaled(Tensor x, float by=2, *, int plus=0, bool flips=False, Tensor? bias=None) -> Tensor");
    m.def("joined", &joined);
    m.def("fill(Tensor(a!) x, float? value) -> ()");
    m.impl("fill", torch::kCPU, TORCH_FN(fill));
    m.def("twice(Tensor x) -> Tensor", [](Tensor x) { return x * 2; });
}
TORCH_LIBRARY_IMPL(SCOPE, CPU, m) { m.impl("scaled", scaled); }

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
    m.doc() = "everything";
#define BIND(name) m.def(#name, &name);
    BIND(facts) BIND(size_of) BIND(first) BIND(has_data) BIND(item) BIND(scalar) BIND(undefined) BIND(made) BIND(operators) BIND(written)
    BIND(without_grad) BIND(dispatched) BIND(throws)
    m.def("throws_wrapped", torch::wrap_pybind_function(throws)).def("warns", torch::wrap_pybind_function(warns), "It warns.");
    m.def("with_object", with_object, py::arg("holder"), py::arg("bias") = py::none());
    m.def("named", [](int a, float b, std::optional<int> c) { return a + b + c.value_or(100); }, py::arg("a"), py::arg("b") = 2,
          py::arg("c") = std::nullopt);
    m.def("nothing", [] { return Tensor(); });
#define SAME(name, ...) m.def("same_" #name, same<__VA_ARGS__>);
    SAME(int, int) SAME(long, int64_t) SAME(byte, uint8_t) SAME(size, size_t) SAME(float, float) SAME(double, double)
    SAME(bool, bool) SAME(string, std::string) SAME(tensor, Tensor) SAME(scalar, at::Scalar) SAME(dtype, torch::Dtype)
    SAME(shape, at::IntArrayRef) SAME(ints, std::vector<int>) SAME(bools, std::vector<bool>) SAME(tensors, std::vector<Tensor>)
    SAME(optional, c10::optional<Tensor>) SAME(tuple, std::tuple<int, std::vector<double>>)
}
