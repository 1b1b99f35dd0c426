import threading
import time

from distgemm.runtime.worker.compute_thread import ComputeThread


def test_a_call_is_made_by_its_caller_only_while_the_thread_is_idle():
    compute, go, order = ComputeThread(), threading.Event(), []
    assert compute.run_here_if_idle(threading.get_ident).result() == threading.get_ident()
    compute.submit(lambda: order.append(go.wait(10)))
    behind = compute.run_here_if_idle(lambda: order.append(threading.get_ident()))
    go.set()
    behind.result()
    assert order == [True, compute.submit(threading.get_ident).result()]
    assert compute.run_here_if_idle(threading.get_ident).result() == threading.get_ident()
    compute.shutdown()


def test_calls_never_overlap():
    compute, inside, most = ComputeThread(), [], []

    def call():
        inside.append(None)
        time.sleep(1e-4)
        most.append(len(inside))
        inside.pop()

    def keep_calling(submit):
        for _ in range(100):
            submit(call).result()

    ways = (compute.submit, compute.run_here_if_idle, compute.run_here_if_idle)
    threads = [threading.Thread(target=keep_calling, args=[submit]) for submit in ways]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    compute.shutdown()
    assert most == [1] * 300
