/* The stand-ins for the arguments of `Tensor::index` and `index_put_`. See values.hpp. */
namespace at::indexing {

constexpr std::nullopt_t None = std::nullopt;
struct EllipsisIndexType {};
constexpr EllipsisIndexType Ellipsis{};

struct Slice {
    Slice(std::optional<int64_t> start = None, std::optional<int64_t> stop = None, std::optional<int64_t> step = None)
        : start_(start.value_or(step < 0 && step ? last : 0)), stop_(stop.value_or(step < 0 && step ? -last - 1 : last)),
          step_(step.value_or(1))
    {
        TORCH_CHECK_VALUE(step != 0, "slice step cannot be zero");
    }

private:
    static constexpr int64_t last = (int64_t(1) << 62) - 1;
    SymInt start_, stop_, step_;
};

struct TensorIndex {
    TensorIndex(std::nullopt_t) : kind_(IsNone) {}
    TensorIndex(EllipsisIndexType) : kind_(IsEllipsis) {}
    TensorIndex(const char* dots) : kind_(IsEllipsis) { TORCH_CHECK_VALUE(!strcmp(dots, "..."), '"', dots, "\" is no index"); }
    TensorIndex(int64_t position) : position_(position), kind_(IsPosition) {}
    TensorIndex(int position) : position_(position), kind_(IsPosition) {}
    template <class T, class = std::enable_if_t<std::is_same_v<T, bool>>> TensorIndex(T truth) : truth_(truth), kind_(IsTruth) {}
    TensorIndex(Slice slice) : slice_(slice), kind_(IsSlice) {}
    TensorIndex(Tensor tensor) : tensor_(tensor), kind_(IsTensor) {}

private:
    SymInt position_;
    bool truth_ = false;
    Slice slice_;
    Tensor tensor_;
    enum { IsNone, IsEllipsis, IsPosition, IsTruth, IsSlice, IsTensor } kind_;
};

}
