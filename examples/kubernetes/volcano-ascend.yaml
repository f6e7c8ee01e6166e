# MWPO on two nodes of eight Ascend 910B, under Volcano. After a failure, all pods start again and resume.
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata:
  name: mwpo-8b
  labels:
    ring-controller.atlas: ascend-910b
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
        metadata:
          labels:
            ring-controller.atlas: ascend-910b
        spec:
          restartPolicy: Never
          terminationGracePeriodSeconds: 900 # After SIGTERM, the job finishes its step and saves.
          containers:
            - name: nemo-mwpo
              image: registry.example.com/nemo-mwpo:ascend # from docker/ascend.Dockerfile
              command: # CANN's variables come first. With exec, SIGTERM reaches the job and not the shell.
                - bash
                - -c
                - source /usr/local/Ascend/ascend-toolkit/set_env.sh && exec "$0" "$@"
                - nemo-mwpo
                - train
              args:
                - backend=ascend
                - method=mwpo
                - model.name=/shared/Llama-3-8B
                - data.train=/shared/pairs.jsonl
                - data.validation_size=1000
                - data.max_length=2048
                - output_dir=/shared/mwpo-8b
                - cache_dir=/shared/cache
              env:
                - {name: HF_HUB_OFFLINE, value: "1"}
                - name: ASCEND_VISIBLE_DEVICES # The devices that MindCluster's scheduler has chosen
                  valueFrom:
                    fieldRef:
                      fieldPath: metadata.annotations['huawei.com/Ascend910']
              resources:
                limits: {huawei.com/Ascend910: 8}
              volumeMounts:
                - {name: shared, mountPath: /shared}
                - {name: shm, mountPath: /dev/shm}
                - {name: driver, mountPath: /usr/local/Ascend/driver, readOnly: true}
          volumes:
            - name: shared # All pods must be able to write to it: ReadWriteMany.
              persistentVolumeClaim: {claimName: shared}
            - name: shm # A container's own /dev/shm has only 64 MB.
              emptyDir: {medium: Memory}
            - name: driver
              hostPath: {path: /usr/local/Ascend/driver}
    - name: worker
      replicas: 1 # One less than the number of nodes
      template: *pod
