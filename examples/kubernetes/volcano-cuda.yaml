# HyPO on two nodes of eight GPUs, under Volcano. After a failure, all pods start again and resume.
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata:
  name: hypo-8b
spec:
  schedulerName: volcano
  minAvailable: 2 # The number of nodes: the master and all workers
  maxRetry: 3
  plugins:
    pytorch: [--master=master, --worker=worker, --port=23456] # This numbers the pods.
    svc: []
  policies:
    - events: [PodFailed, PodEvicted]
      action: RestartJob
  tasks:
    - name: master
      replicas: 1
      template: &pod
        spec:
          restartPolicy: Never
          terminationGracePeriodSeconds: 900 # After SIGTERM, the job finishes its step and saves.
          containers:
            - name: nemo-mwpo
              image: registry.example.com/nemo-mwpo:cuda # from docker/cuda.Dockerfile
              command: [nemo-mwpo, train]
              args:
                - recipe=hypo_llama3_instruct
                - output_dir=/shared/hypo-8b
                - cache_dir=/shared/cache
              env:
                - {name: HF_HOME, value: /shared/huggingface}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: huggingface, key: token, optional: true}
              resources:
                limits: {nvidia.com/gpu: 8}
              volumeMounts:
                - {name: shared, mountPath: /shared}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: shared # All pods must be able to write to it: ReadWriteMany.
              persistentVolumeClaim: {claimName: shared}
            - name: shm # A container's own /dev/shm has only 64 MB.
              emptyDir: {medium: Memory}
    - name: worker
      replicas: 1 # One less than the number of nodes
      template: *pod
