#ifndef QUIRE_KERNELS_CPU_CPU_DEVICE_H_
#define QUIRE_KERNELS_CPU_CPU_DEVICE_H_

#include <memory>

#include "kernels/cpu/thread_pool.h"
#include "kernels/device.h"

namespace quire::cpu {

std::unique_ptr<Device> CreateDevice(ThreadPool& pool);

}  // namespace quire::cpu

#endif  // QUIRE_KERNELS_CPU_CPU_DEVICE_H_
