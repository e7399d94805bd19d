! Prints a model's output and gradient from OpenMP threads, and then gives it a bad id, with and without a status.
program adjoint
  use, intrinsic :: iso_c_binding
  use rows
  implicit none
  integer, parameter :: n = 40
  integer :: ids(n), i, status
  real(c_double) :: x(3, 2, n), y(rows_y_size, n), seed(rows_y_size, n), gradient(3, 2, n)
  real(c_double), allocatable :: workspace(:)

  ids = [(mod(i, 5), i=1, n)]
  x = reshape([(sin(real(i, c_double)), i=1, size(x))], shape(x))
  seed = 1
  !$omp parallel private(workspace)
  allocate (workspace(rows_workspace_size))
  !$omp do
  do i = 1, n
    call rows_predict(ids(i:i), x(:, :, i), y(:, i), 1)
    call rows_gradient(ids(i:i), x(:, :, i), seed(:, i), gradient(:, :, i), 1, workspace=workspace)
  end do
  !$omp end parallel
  ids(7) = 5
  print "(es25.17)", y, gradient
  call rows_predict(ids, x, y, n, status)
  print *, status
  flush (6)
  call rows_predict(ids, x, y, n)
  print *, -1
end program
