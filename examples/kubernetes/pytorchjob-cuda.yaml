# HyPO on two nodes of eight GPUs, under Kubeflow's training operator 1. After a failure, the pods resume.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: hypo-8b
spec:
  runPolicy:
    backoffLimit: 6 # Restarts, summed over all pods
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: OnFailure
      template: &pod
        spec:
          terminationGracePeriodSeconds: 900 # After SIGTERM, the job finishes its step and saves.
          containers:
            - name: pytorch # The operator needs this name.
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
    Worker:
      replicas: 1 # One less than the number of nodes
      restartPolicy: OnFailure
      template: *pod
