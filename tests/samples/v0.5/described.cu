#pragma pack(1)
struct Packed { char c; alignas(8) int n; char z; };
#pragma pack()
struct Point { float x, y, z; };
extern "C" __global__ void k(Packed *packed, Point *points, Point origin) { packed->n = points->x + origin.y; }
template <int N = 4, class T> __global__ void fill(T *x) { *x = N; }
