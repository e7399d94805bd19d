! Heat spreads round a ring, with the flux that closure.py has learnt. Each rank has an arc of the cells.
program solver
  use mpi_f08
  use flux
  implicit none
  integer, parameter :: cells = 64, steps = 1000
  real, parameter :: dx = 1.0 / cells, dt = 0.2 * dx**2, pi = acos(-1.0)
  real, allocatable :: t(:), state(:, :), q(:, :)
  real :: own(cells), whole(cells)
  integer :: rank, ranks, left, right, first, n, i, step, unit

  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks)
  if (ranks > cells) error stop "there are more ranks than cells"
  left = modulo(rank - 1, ranks)
  right = modulo(rank + 1, ranks)
  first = cells * rank / ranks
  n = cells * (rank + 1) / ranks - first
  allocate (t(0:n + 1), state(flux_x_size, 0:n), q(flux_y_size, 0:n))
  t(1:n) = [(0.6 + 0.5 * sin(2 * pi * (first + i - 0.5) * dx), i=1, n)]

  do step = 1, steps
    call shift(t(n), right, t(0), left)
    call shift(t(1), left, t(n + 1), right)
    state(1, :) = (t(1:) + t(:n)) / 2
    state(2, :) = (t(1:) - t(:n)) / dx
    call flux_predict(state, q, n + 1)  ! a row for each face
    t(1:n) = t(1:n) - dt / dx * (q(1, 1:) - q(1, :n - 1))
  end do

  own = 0
  own(first + 1:first + n) = t(1:n)
  call MPI_Reduce(own, whole, cells, MPI_REAL, MPI_SUM, 0, MPI_COMM_WORLD)
  if (rank == 0) then
    open (newunit=unit, file="temperature.txt", action="write")
    write (unit, "(es16.8)") whole
    close (unit)
    print "(a, f6.4, a, f6.4, a)", "the temperature is now ", minval(whole), " to ", maxval(whole), "; wrote temperature.txt"
  end if
  call MPI_Finalize()

contains

  subroutine shift(sent, to, received, from)
    real, intent(in) :: sent
    real, intent(out) :: received
    integer, intent(in) :: to, from
    call MPI_Sendrecv(sent, 1, MPI_REAL, to, 0, received, 1, MPI_REAL, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE)
  end subroutine
end program
