/* The stand-ins for torch's CUDA streams, guards and checks. See values.hpp. */
namespace c10::cuda {

DeviceIndex device_count() noexcept;
DeviceIndex current_device();
DeviceIndex ExchangeDevice(DeviceIndex);
cudaError_t MaybeSetDevice(DeviceIndex);
void device_synchronize();

class CUDAStream {
public:
    cudaStream_t stream() const;
    operator cudaStream_t() const { return stream(); }
    void synchronize() const;
    bool query() const;
    Device device() const { return device_; }
    DeviceIndex device_index() const { return device_.index(); }
    int64_t id() const { return id_; }
    bool operator==(const CUDAStream& other) const { return device_ == other.device_ && id_ == other.id_; }
    bool operator!=(const CUDAStream& other) const { return !(*this == other); }

private:
    Device device_;
    int64_t id_;
};
CUDAStream getCurrentCUDAStream(DeviceIndex = -1);
CUDAStream getDefaultCUDAStream(DeviceIndex = -1);

struct OptionalCUDAGuard {
    OptionalCUDAGuard() {}
    explicit OptionalCUDAGuard(std::optional<DeviceIndex> index) { if (index) enter(Device(kCUDA, *index)); }
    explicit OptionalCUDAGuard(std::optional<Device> device) { if (device) enter(*device); }
    OptionalCUDAGuard(const OptionalCUDAGuard&) = delete;
    ~OptionalCUDAGuard() { if (earlier_ >= 0) MaybeSetDevice(earlier_); }

private:
    void enter(Device device)
    {
        TORCH_CHECK(device.is_cuda(), "a CUDA guard needs a CUDA device, and got ", device);
        earlier_ = device.has_index() ? ExchangeDevice(device.index()) : current_device();
    }
    DeviceIndex earlier_ = -1;
};

struct CUDAGuard : private OptionalCUDAGuard {
    explicit CUDAGuard(DeviceIndex index) : CUDAGuard(Device(kCUDA, index)) {}
    explicit CUDAGuard(Device device) : OptionalCUDAGuard(std::optional<Device>(device)) {}
};

}

namespace at::cuda {
cudaDeviceProp* getCurrentDeviceProperties();
cudaDeviceProp* getDeviceProperties(DeviceIndex);
int warp_size();
}

#define C10_CUDA_CHECK(call)                                                                                    \
    do {                                                                                                        \
        const cudaError_t jitcache_status = call;                                                               \
        ::c10::cuda::c10_cuda_check_implementation(jitcache_status, __FILE__, __func__, __LINE__, true);        \
    } while (false)
#define AT_CUDA_CHECK(call) C10_CUDA_CHECK(call)
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())
