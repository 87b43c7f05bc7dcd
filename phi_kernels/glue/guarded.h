// ctypes knows nothing of C++ exceptions, and one that reached it would abort the process.
#pragma once

#include <exception>
#include <string>

namespace paddle_ext::glue {

// _library.py knows these by their values.
enum Status : int { kDone, kNotContiguous, kInvalidArgument, kFailed };

inline thread_local std::string last_error;

// The body of every function that Python calls and that can throw.
template <typename Body>
Status Guarded(Body body) noexcept {
  try {
    body();
    return kDone;
  } catch (const std::exception& error) {
    last_error = error.what();
  } catch (...) {
    last_error = "Paddle threw an exception of an unknown type.";
  }
  return last_error.find("InvalidArgument") == std::string::npos ? kFailed : kInvalidArgument;
}

}  // namespace paddle_ext::glue
