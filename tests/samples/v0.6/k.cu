struct alignas(16) Point { float x, y, z; };
enum class Mode : short { plain };
__constant__ float taps[5];
__global__ void k(Point *points, Mode *modes) { points->x = taps[int(*modes)]; }
