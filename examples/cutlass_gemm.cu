// d = a @ b.T in half precision on Hopper's tensor cores, through CUTLASS 3's device API.
#include <cuda/std/mdspan>
#include <stdexcept>

#include <cutlass/cutlass.h>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

using Half = cutlass::half_t;
using Rows = cutlass::layout::RowMajor;
using Columns = cutlass::layout::ColumnMajor;
using Hopper = cutlass::arch::Sm90;
using TensorCores = cutlass::arch::OpClassTensorOp;
using Tile = cute::Shape<cute::_128, cute::_128, cute::_64>;
using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;
constexpr int alignment = 8;

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    Hopper, TensorCores, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float, float,
    void, Rows, alignment, Half, Rows, alignment, cutlass::epilogue::TmaWarpSpecializedCooperative>::CollectiveOp;
using Stages = cutlass::gemm::collective::StageCountAutoCarveout<int(sizeof(Epilogue::SharedStorage))>;
using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    Hopper, TensorCores, Half, Rows, alignment, Half, Columns, alignment, float, Tile, Cluster, Stages,
    cutlass::gemm::KernelTmaWarpSpecializedCooperative>::CollectiveOp;
using Kernel = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int>, Mainloop, Epilogue>;
using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

template <class T> using Matrix = cuda::std::mdspan<T, cuda::std::dextents<int, 2>>;

static void check(cutlass::Status status) {
    if (status != cutlass::Status::kSuccess)
        throw std::runtime_error(cutlassGetStatusString(status));
}

void gemm(Matrix<const Half> a, Matrix<const Half> b, Matrix<Half> d, float scale = 1, cudaStream_t stream = 0) {
    int m = a.extent(0), n = b.extent(0), k = a.extent(1);
    if (b.extent(1) != k || d.extent(0) != m || d.extent(1) != n)
        throw std::invalid_argument("the shapes must be (m, k), (n, k) and (m, n)");
    auto rows_of = [](int64_t length) { return cute::make_stride(length, cute::_1{}, int64_t(0)); };
    Gemm::Arguments arguments{
        cutlass::gemm::GemmUniversalMode::kGemm,
        {m, n, k},
        {a.data_handle(), rows_of(k), b.data_handle(), rows_of(k)},
        {{scale, 0}, nullptr, rows_of(n), d.data_handle(), rows_of(n)},
    };
    check(Gemm::can_implement(arguments));
    check(Gemm().run(arguments, nullptr, stream));
}
